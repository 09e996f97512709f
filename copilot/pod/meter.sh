# Measures tasks for the copilot, which cannot see this container's processes. copilot/job/meter.py has the reasons.

# Sets _an_ticks to the CPU time of all the processes that this shell has waited for, and _an_used to its rise.
count_ticks() {
    _an_stat=''
    read -r _an_stat </proc/self/stat
    set -- ${_an_stat##*) }
    # A signal ends `read` early. The rise is then unknown, and so is the next one.
    [ $# -gt 15 ] || { _an_used='' _an_ticks=''; return; }
    _an_used=${_an_ticks:+$((${14} + ${15} - _an_ticks))} _an_ticks=$((${14} + ${15}))
}

# Takes a slot's number. Prints a sample of its task's session, as kB held, the largest peak in kB, and CPU ticks.
sample_slot() {
    read -r _an_process <"$_an_pipes/$1.pid"
    "$_an_box" awk -v slot="$_an_process" '
        function kb(file, key,  line, found) {
            while ((getline line <file) > 0) if (index(line, key) == 1) found = substr(line, length(key) + 1)
            close(file)
            return found + 0
        }
        BEGIN {
            for (i = 1; i < ARGC; i++) {
                file = ARGV[i] "/stat"
                if ((getline <file) > 0 && sub(/.*\) /, "")) {
                    session[i] = $4; used[i] = $12 + $13 + $14 + $15; size[$4]++
                    if ($2 == slot && ARGV[i] == "/proc/" $4) task = $4
                }
                close(file)
            }
            if (!task) exit 1
            for (i in session) if (session[i] == task) {
                share = size[task] > 1 ? kb(ARGV[i] "/smaps_rollup", "Pss:") : 0
                held += share ? share : kb(ARGV[i] "/status", "VmRSS:")
                peak = kb(ARGV[i] "/status", "VmHWM:")
                if (peak > largest) largest = peak
                ticks += used[i]
            }
            printf "%.0f %.0f %.0f\n", held, largest, ticks
        }' /proc/[0-9]* || echo
}

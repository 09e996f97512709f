# Measures tasks for the copilot, which cannot see this container's processes. copilot/job/meter.py has the reasons.

# Sets _an_ticks to the CPU time of all the processes that this shell has waited for. The shell reads a file byte by
# byte, so after a quick task it does not, and _an_ticks is empty.
count_ticks() {
    _an_ticks='' _an_stat=''
    read_clock
    [ $((_an_now - ${_an_began:-$_an_now})) -ge 20 ] && read -r _an_stat </proc/self/stat || return 0
    set -- ${_an_stat##*) }
    _an_ticks=$((${14} + ${15}))
}

# Takes a slot's number. Prints a sample of its task's session: kB held, the largest peak in kB, CPU ticks, and the
# slot's _an_ticks from before this task.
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
                    if (ARGV[i] == "/proc/" slot) before = $14 + $15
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
            printf "%.0f %.0f %.0f %.0f\n", held, largest, ticks, before
        }' /proc/[0-9]* || echo
}

# Waits for what a task has left running, such as the compressor in `cmd > >(gzip > OUT)`. Killing that at once
# would cut the result short, and waiting for its end would hang on a server, so it is waited for while it works.
#
# Any POSIX shell can run this file. The script that follows it sets _an_session to the task's session, and defines:
#   writes_result /proc/PID   whether that process has the result open for writing; adds its progress to _an_written
#   is_held_up                whether a writer may be waiting for the container's log to be taken
#   pause SECONDS
# Times are in hundredths of a second, the unit of both /proc/uptime and /proc/PID/stat.

read_clock() {
    read -r _an_now _an_key </proc/uptime
    _an_now=$((${_an_now%.*} * 100 + 1${_an_now#*.} - 100))
}

list_processes() {
    set -- /proc/[0-9]*
    _an_processes=$*
}

# Takes /proc/PID. In a pod that shares its process ids, another container's writer is not the task's.
look_at_process() {
    read -r _an_stat <"$1/stat" || return
    set -- "$1" ${_an_stat##*) }
    [ $# -gt 16 ] && [ "$2" != Z ] || return
    if { [ "$5" = "$_an_session" ] || [ "$1/ns/mnt" -ef /proc/self/ns/mnt ]; } && writes_result "$1"; then
        _an_writers="$_an_writers ${1#/proc/}"
    elif [ "$5" != "$_an_session" ]; then
        return
    fi
    [ "$5" != "$_an_session" ] || _an_members="$_an_members ${1#/proc/}"
    _an_cpu=$((_an_cpu + ${13} + ${14} + ${15} + ${16}))
}

# The processes in _an_ours are passed over. A process that forks and exits during a pass hides its child, so those
# that are new get another pass. Other slots may start processes all the time, so the passes are few.
look_at_leftovers() {
    _an_members='' _an_writers='' _an_written='' _an_cpu=0 _an_seen=''
    list_processes
    for _an_pass in 1 2 3; do
        for _an_process in $_an_processes; do
            case " $_an_ours $_an_seen " in
            *" $_an_process "*) ;;
            *) look_at_process "$_an_process" 2>/dev/null ;;
            esac
        done
        _an_seen=$_an_processes
        list_processes
        [ "$_an_seen" != "$_an_processes" ] || return 0
    done
}

# A process that has dodged every pass still shows in the task's group.
has_leftovers() {
    [ "$_an_members$_an_writers" ] || { [ "$_an_seen" != "$_an_processes" ] && kill -0 "-$_an_session" 2>&-; }
}

# Succeeds if nothing is left, or if what is left has been idle for 3 s. Fails on a stop, or when patience ends:
# after a minute, or as long as the task ran since _an_began. With an argument, patience with writers has no end.
await_leftovers() {
    read_clock
    _an_worked=$_an_now _an_pause=0.01 _an_old_cpu=$_an_cpu _an_old_written=$_an_written
    _an_patience=$((_an_now + (_an_now - _an_began > 6000 ? _an_now - _an_began : 6000)))
    while has_leftovers && [ $((_an_now - _an_worked)) -lt 300 ]; do
        [ -z "$_an_stopped" ] || return 1
        [ "$_an_now" -lt "$_an_patience" ] || [ "${1:+$_an_writers}" ] || return 1
        pause "$_an_pause"
        _an_pause=0.2
        look_at_leftovers
        read_clock
        # The sum falls when a process ends. An idle server's timers use less than 0.1 s.
        _an_used=$((_an_cpu - _an_old_cpu))
        if [ "${_an_used#-}" -ge 10 ] || [ "$_an_written" != "$_an_old_written" ] || is_held_up; then
            _an_worked=$_an_now _an_old_cpu=$_an_cpu _an_old_written=$_an_written
        fi
    done
}

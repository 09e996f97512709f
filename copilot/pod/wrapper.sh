# Runs commands for the copilot, on a static busybox, in an image that may hold nothing else. It follows program.sh
# and leftovers.sh. The other end, and what the two say, is in channel.py. Each variable starts with _an_,
# since a name that the task's environment also has would be changed for the task.
_an_box=$1/busybox _an_name=$2 _an_pipes=$1/containers/$2 _an_start=$3 _an_grace=$4 _an_cgroups=$5
shift 5
_an_busy='' _an_stopped='' _an_task='' _an_failed=0 _an_stops=0 _an_result=''

signal_task() {
    [ -z "$_an_task" ] || kill "-$1" "-$_an_task" 2>&- || kill "-$1" "$_an_task" 2>&-
}

stop() {
    [ "$_an_busy" ] || exit "$_an_failed"
    _an_stopped=1
    # The kubelet and the copilot both say stop, and one trap can interrupt another. A second SIGTERM would
    # kill what the task runs to save its checkpoint, so this counts and tests in one step.
    [ $((_an_stops += 1)) != 1 ] || signal_task TERM
}

# The file that counts this container's kills for memory, in cgroup v2 or v1. A privileged
# container sees the whole tree, and others see only their own part, as the root.
find_oom_file() {
    while IFS=: read -r _an_key _an_key _an_path; do
        case $_an_key in
        '') _an_oom_file=$_an_cgroups$_an_path/memory.events ;;
        memory) _an_oom_file=$_an_cgroups/memory$_an_path/memory.oom_control ;;
        *) continue ;;
        esac
        [ -r "$_an_oom_file" ] && return
    done </proc/self/cgroup
    for _an_oom_file in "$_an_cgroups/memory.events" "$_an_cgroups/memory/memory.oom_control" /dev/null; do
        [ -r "$_an_oom_file" ] && return
    done
}

count_oom_kills() {
    _an_kills=0
    while read -r _an_key _an_count; do
        [ "$_an_key" = oom_kill ] && _an_kills=$_an_count
    done <"$_an_oom_file"
}

start_task() {
    exec_program "$@" >"$_an_log.stdout.pipe" 2>"$_an_log.stderr.pipe" 3<&- 4>&- 6<&- &
    _an_task=$!
}

# A signal ends `wait` early, with a status that is not the process's own.
wait_for() {
    while _an_woken=''; wait "$1" 2>&-; _an_status=$?; [ "$_an_woken" ]; do :; done
}

# Wait for a tee to copy the rest of its pipe, however slowly the container's log is taken. Only a daemon that
# left the task's group can keep the pipe open, and then the tee is killed once the pipe is empty, or at last.
# With no such writer, opening the pipe blocks, so nothing is killed.
drain() {
    {
        _an_count=30
        while true <"$2"; "$_an_box" sleep 1; read -t 0 <"$2" && [ $((_an_count -= 1)) != 0 ]; do :; done
        kill -KILL "$1"
    } >/dev/null 2>&1 3<&- 4>&- 6<&- &
    _an_guard=$!
    wait_for "$1"
    kill -KILL "$_an_guard" 2>&-
    wait_for "$_an_guard"
}

# The attempt's orders set _an_result to `outputs`, to `stdout`, or to nothing if this container makes no result.
writes_result() {
    case $_an_result in
    outputs) _an_path=$ARRAYNODE_OUTPUTS/ ;;
    stdout) _an_path=$_an_log.stdout.pipe ;;
    *) return 1 ;;
    esac
    # The permissions of a descriptor's link show how the file was opened.
    _an_fds=$("$_an_box" ls -ln "$1/fd" | "$_an_box" awk -v to=" -> $_an_path" '/^l.w/ && index($0, to) { print $9 }')
    [ "$_an_fds" ] || return 1
    if [ "$_an_result" = stdout ]; then
        _an_written=$("$_an_box" stat -c %s "$_an_log.stdout")
    else
        for _an_fd in $_an_fds; do
            read -r _an_key _an_count <"$1/fdinfo/$_an_fd" && _an_written="$_an_written $_an_count"
        done
    fi
    return 0
}

is_held_up() {
    [ "$_an_result" = stdout ] && [ "$_an_writers" ] && read -t 0 <>"$_an_log.stdout.pipe"
}

pause() {
    "$_an_box" sleep "$1"
}

# After a success, let what the task left finish the result. An output that stays open is unfinished, while
# stdout is held by any idle server.
finish_result() {
    look_at_leftovers
    [ "$_an_code" = 0 ] && [ -z "$_an_stopped" ] && has_leftovers || return 0
    echo "lingers 0" >&4
    if [ "$_an_result" = outputs ]; then
        await_leftovers for-writers
    else
        await_leftovers && return
    fi
    [ -z "$_an_writers" ] || _an_end=still-writing
}

# A daemon that has no output open is spared. A process may fork before its signal comes, hence the rounds.
kill_leftovers() {
    kill -KILL "-$_an_task" 2>&-
    for _an_pause in 0 0.01 0.1 0.5; do
        [ "$_an_result" = outputs ] || _an_writers=''
        [ "$_an_members$_an_writers" ] || return
        kill -KILL $_an_members $_an_writers 2>&-
        pause "$_an_pause"
        look_at_leftovers
    done
}

execute() {
    _an_log=$_an_folder/$_an_name
    "$_an_box" tee "$_an_log.stdout" <"$_an_log.stdout.pipe" 3<&- 4>&- &
    _an_out=$!
    "$_an_box" tee "$_an_log.stderr" <"$_an_log.stderr.pipe" >&2 3<&- 4>&- &
    _an_err=$!
    read_clock
    _an_began=$_an_now _an_ours="$_an_older /proc/$_an_out /proc/$_an_err"
    start_task "$@"
    _an_session=$_an_task
    [ -z "$_an_stopped" ] || signal_task TERM
    wait_for "$_an_task"
    _an_code=$_an_status
    finish_result
    kill_leftovers
    _an_task=''
    drain "$_an_out" "$_an_log.stdout.pipe"
    drain "$_an_err" "$_an_log.stderr.pipe"
}

# The task must not start from a part of its checkpoint.
unpack_checkpoint() {
    "$_an_box" tar -xof "$1" -C "$ARRAYNODE_CHECKPOINT" && "$_an_box" rm -f "$1" || exit 1
}

# The copilot is another user, and must read the outputs and the checkpoint, and then remove them.
share_outputs() {
    "$_an_box" find "$ARRAYNODE_OUTPUTS" "$_an_folder/checkpoint" \
        \( -type d ! -perm -777 -o -type f ! -perm -444 \) \
        -exec "$_an_box" chmod a+rwX {} + 2>/dev/null
}

run_attempt() {
    # This sets the attempt's variables, makes its folders and, for the task, fills the checkpoint and sets "$@".
    . "$_an_folder/$_an_name.sh"
    count_oom_kills
    _an_kills_before=$_an_kills _an_end=exited
    if ! find_program "$1"; then
        echo "command not found: $1" >&2
        _an_code=127 _an_end=not-found
    else
        shift
        execute "$@"
        share_outputs
    fi
    count_oom_kills
    [ "$_an_kills" = "$_an_kills_before" ] || _an_end=out-of-memory
    [ "$_an_code" = 0 ] || _an_failed=$_an_code
}

trap '_an_woken=1; stop' TERM INT HUP QUIT
trap '_an_woken=1; signal_task KILL' USR1
trap '[ -z "$_an_watch" ] || kill -KILL "$_an_watch" 2>&-' EXIT

# Opening a pipe for both reading and writing never blocks. Once 5 is closed, the copilot is the only writer.
exec 4<>"$_an_pipes/reports" 5<>"$_an_pipes/orders" 3<"$_an_pipes/orders"
: >"$_an_pipes/wrapper-came"
echo hello >&4
if [ ! -e "$_an_pipes/copilot-came" ] && ! read -r -t "$_an_start" _an_key <&3; then
    echo "the copilot did not start" >&2
    exit 143
fi
exec 5<>"$_an_pipes/lifeline" 6<"$_an_pipes/lifeline" 5>&-
{
    read -r _an_key <&6
    kill -TERM $$
    exec 5<>"$_an_pipes/lifeline"
    read -r -t "$_an_grace" _an_key <&5
    kill -USR1 $$
} >&- 2>&- 3<&- 4>&- &
_an_watch=$!
find_oom_file
keep_odd_variables
list_processes
_an_older=$_an_processes

while read -r _an_order _an_folder <&3; do
    case $_an_order in
    done) break ;;
    run)
        _an_busy=1
        run_attempt "$@"
        _an_busy=''
        [ -z "$_an_stopped" ] || exit $((_an_code ? _an_code : 143))
        echo "$_an_end $_an_code" >&4
        ;;
    esac
done
exit "$_an_failed"

# One slot of wrapper.sh: a shell that runs the copilot's attempts one after another, and touches no other slot's
# processes. A task that leaves no file and no process behind costs one fork, its own.

signal_task() {
    [ -z "$_an_task" ] || kill "-$1" "-$_an_task" 2>&- || kill "-$1" "$_an_task" 2>&-
}

stop_task() {
    _an_stopped=1
    # The kubelet and the copilot both say stop, and one trap can interrupt another. A second SIGTERM would
    # kill what the task runs to save its checkpoint, so this counts and tests in one step.
    [ -z "$_an_task" ] || [ $((_an_stops += 1)) != 1 ] || signal_task TERM
}

# The copilot's marks are in the attempt's folder, so a signal that comes late cannot stop the next attempt.
obey_marks() {
    [ ! -e "$_an_folder/stop" ] || stop_task
    [ ! -e "$_an_folder/kill" ] || signal_task KILL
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

# A resident outlasts its attempts, so it compares the counts itself.
name_kills_file() {
    export ARRAYNODE_KILLS_FILE="$_an_oom_file"
}

count_oom_kills() {
    _an_kills=0
    while read -r _an_key _an_count; do
        [ "$_an_key" = oom_kill ] && _an_kills=$_an_count
    done <"$_an_oom_file"
}

# A signal ends `wait` early, with a status that is not the process's own.
wait_for() {
    while _an_woken=''; wait "$1" 2>&-; _an_status=$?; [ "$_an_woken" ]; do :; done
}

# Takes /proc/PID. The attempt's orders set _an_result to `outputs`, to `stdout`, or to nothing if this container makes
# no result.
writes_result() {
    case $_an_result in
    outputs) writes_output "$1" ;;
    stdout) holds_stdout "$1" ;;
    *) return 1 ;;
    esac
}

writes_output() {
    # One listing serves a whole pass. The permissions of a descriptor's link show how the file was opened.
    [ "$_an_listed" = "$_an_processes" ] || _an_fds=$("$_an_box" ls -ln /proc/self/fd /proc/[0-9]*/fd |
        "$_an_box" awk -v to=" -> $ARRAYNODE_OUTPUTS/" '
            /^\/proc/ { sub(/:$/, "info/"); folder = $0 }
            /^l.w/ && index($0, to) { print folder $9 }')
    _an_listed=$_an_processes
    case $_an_fds in *"$1/"*) ;; *) return 1 ;; esac
    for _an_fd in $_an_fds; do
        read -r _an_key _an_count <"$_an_fd" && _an_written="$_an_written $_an_count"
    done
    return 0
}

# A write to a named pipe changes its time.
holds_stdout() {
    for _an_fd in "$1"/fd/*; do
        [ "$_an_fd" -ef "$_an_log.stdout" ] || continue
        _an_written=$("$_an_box" stat -c %y "$_an_log.stdout")
        return 0
    done
    return 1
}

is_held_up() {
    [ "$_an_result" = stdout ] && [ "$_an_writers" ] && read -t 0 <>"$_an_log.stdout"
}

pause() {
    "$_an_box" sleep "$1"
    _an_listed=''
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
    _an_log=$_an_folder/$_an_name _an_listed=''
    # The copilot reads both pipes. This shell holds them too, so that the copilot's death sends no SIGPIPE.
    exec 7<>"$_an_log.stdout" 8<>"$_an_log.stderr"
    read_clock
    _an_began=$_an_now
    exec_program "$@" >"$_an_log.stdout" 2>"$_an_log.stderr" 3<&- 4>&- 7<&- 8<&- &
    _an_task=$! _an_session=$!
    [ -z "$_an_stopped" ] || stop_task
    obey_marks
    wait_for "$_an_task"
    _an_code=$_an_status
    finish_result
    kill_leftovers
    _an_task=''
    exec 7<&- 8<&-
}

# Takes NAME=VALUE for each variable. A name that no shell takes goes the way of the container's own.
give_variables() {
    _an_odd=$_an_own_odd
    for _an_key; do
        keep_if_odd "$_an_key" || export "$_an_key"
    done
}

# The task must own its folders, or `cp -a` and `tar` would fail to set their times and modes.
make_folders() {
    for _an_path; do
        [ -d "$_an_path" ] || { (umask 0; exec "$_an_box" mkdir -p "$@"); return; }
    done
}

# The task must not start from a part of its checkpoint.
unpack_checkpoint() {
    "$_an_box" tar -xof "$1" -C "$ARRAYNODE_CHECKPOINT" && "$_an_box" rm -f "$1" || exit 1
}

# The copilot is another user, and must read the outputs and the checkpoint, and then remove them.
share_files() {
    set -- "$ARRAYNODE_OUTPUTS" "$_an_folder/checkpoint"
    for _an_path in "$1"/* "$1"/.[!.]* "$1"/..?* "$2"/* "$2"/.[!.]* "$2"/..?*; do
        [ "$_an_result" = outputs ] || [ -e "$_an_path" ] || continue
        "$_an_box" find "$@" \( -type d ! -perm -777 -o -type f ! -perm -444 \) \
            -exec "$_an_box" chmod a+rwX {} + 2>/dev/null
        return
    done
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
        share_files
    fi
    count_oom_kills
    [ "$_an_kills" = "$_an_kills_before" ] || _an_end=out-of-memory
    [ -z "$_an_stopped" ] || _an_code=$((_an_code ? _an_code : 143))
    [ "$_an_code" = 0 ] || _an_failed=$_an_code
}

# Reads its orders from descriptor 3, and writes its reports to descriptor 4.
serve_slot() {
    _an_busy='' _an_leaving='' _an_task='' _an_result='' _an_ours='' _an_folder=$_an_pipes _an_own_odd=$_an_odd
    trap '_an_woken=1 _an_leaving=1; [ "$_an_busy" ] || exit "$_an_failed"; stop_task' TERM
    trap '_an_woken=1; obey_marks' USR1
    trap '_an_woken=1; signal_task KILL' USR2
    # A signal ends `read` early, and leaves its variable as it was.
    while _an_woken='' _an_order=''; read -r _an_order <&3 || [ "$_an_woken" ]; do
        [ "$_an_order" ] || continue
        [ "$_an_ours" ] || read -r _an_ours <"$_an_pipes/ours"
        _an_folder=$_an_order _an_stopped='' _an_stops=0 _an_busy=1
        run_attempt "$@"
        count_ticks
        _an_busy=''
        [ -z "$_an_leaving" ] || { echo "stopped $_an_code" >&4; break; }
        # Both lines go in one write, so an earlier release's copilot, which takes the last line, skips the first.
        echo -e "used $_an_ticks\n$_an_end $_an_code" >&4
    done
    exit "$_an_failed"
}

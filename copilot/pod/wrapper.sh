# The first process of a container that runs commands for the copilot, on a static busybox, in an image that may hold
# nothing else. It follows program.sh, leftovers.sh, meter.sh and slot.sh. The other end, and what the two say, is in
# channel.py.
# Each variable starts with _an_, since a name that the task's environment also has would be changed for the task.
_an_box=$1/busybox _an_name=$2 _an_pipes=$1/wrappers/$2 _an_start=$3 _an_grace=$4 _an_cgroups=$5
shift 5
_an_slots='' _an_relays='' _an_failed=0

# Opens a pipe as descriptor 3. Opening it for both reading and writing never blocks, and once that descriptor is
# closed the copilot is the only writer.
listen_to() {
    exec 5<>"$1" 3<"$1" 5>&-
}

# Once the copilot is gone, an idle slot ends by itself, and a task gets its grace period.
watch_lifeline() {
    while read -r _an_key _an_slot <&3; do
        case $_an_key in
        sample) sample_slot "$_an_slot" 1<>"$_an_pipes/$_an_slot.samples" ;;
        *) kill -USR1 $_an_slots ;;
        esac
    done
    exec 5<>"$_an_pipes/lifeline"
    read -r -t 0.5 _an_key <&5
    kill -TERM $_an_slots
    read -r -t "$_an_grace" _an_key <&5
    kill -USR2 $_an_slots
}

trap '_an_woken=1; [ "$_an_slots" ] || exit 0; kill -TERM $_an_slots 2>&-' TERM INT HUP QUIT
# A slot may be nudged before it has set its own traps.
trap '' USR1

exec 6<>"$_an_pipes/presence" 5<>"$_an_pipes/lifeline"
: >"$_an_pipes/wrapper-came"
if [ ! -e "$_an_pipes/copilot-came" ] && ! read -r -t "$_an_start" _an_key <&5; then
    echo "the copilot did not start" >&2
    exit 143
fi
find_oom_file
keep_odd_variables
for _an_fd in 1 2; do
    listen_to "$_an_pipes/log-$_an_fd"
    "$_an_box" cat <&3 >&"$_an_fd" 6>&- &
    _an_relays="$_an_relays $!"
done
for _an_path in "$_an_pipes"/*.orders; do
    listen_to "$_an_path"
    exec 4<>"${_an_path%.orders}.reports"
    (exec 6>&-; serve_slot "$@") &
    _an_slots="$_an_slots $!"
    echo "$!" >"${_an_path%.orders}.pid"
done
listen_to "$_an_pipes/lifeline"
exec 4>&-
(exec >&- 2>&- 6>&-; watch_lifeline) &
_an_watch=$!
list_processes
echo "$_an_processes" >"$_an_pipes/ours"
echo hello >&6

# This shell waits rather than reads, so that it reaps the orphans of the whole container.
for _an_process in $_an_slots; do
    wait_for "$_an_process"
    [ "$_an_status" -le "$_an_failed" ] || _an_failed=$_an_status
done
kill -KILL "$_an_watch" 2>&-
exec 6>&-
for _an_process in $_an_relays; do
    wait_for "$_an_process"
done
exit "$_an_failed"

find_program() {
_an_program=$1
case $1 in */*) [ -e "$1" ]; return ;; esac
_an_path=$PATH:
while [ "$_an_path" ]; do
_an_program=${_an_path%%:*} _an_path=${_an_path#*:}
_an_program=${_an_program:-.}/$1
[ -f "$_an_program" ] && [ -x "$_an_program" ] && return
done
return 1
}
keep_odd_variables() {
_an_odd=0
while IFS= read -r -d '' _an_key; do
case ${_an_key%%=*} in
"$_an_key") ;;
[0-9]* | *[!A-Za-z0-9_]*) _an_odd=$((_an_odd + 1)); eval "_an_odd_$_an_odd=\$_an_key" ;;
esac
done </proc/self/environ
}
exec_program() {
set -- "$_an_box" setsid "$_an_program" "$@"
_an_count=$_an_odd
while [ "$_an_count" != 0 ]; do
eval "set -- \"\$_an_odd_$_an_count\" \"\$@\""
_an_count=$((_an_count - 1))
done
[ "$_an_odd" = 0 ] || set -- "$_an_box" env -- "$@"
exec "$@"
}
read_clock() {
read -r _an_now _an_key </proc/uptime
_an_now=$((${_an_now%.*} * 100 + 1${_an_now#*.} - 100))
}
list_processes() {
set -- /proc/[0-9]*
_an_processes=$*
}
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
look_at_leftovers() {
_an_members='' _an_writers='' _an_written='' _an_cpu=0
list_processes
_an_seen=$_an_processes
for _an_process in $_an_seen; do
case " $_an_ours " in *" $_an_process "*) ;; *) look_at_process "$_an_process" 2>/dev/null ;; esac
done
list_processes
}
has_leftovers() {
[ "$_an_members$_an_writers" ] || [ "$_an_seen" != "$_an_processes" ]
}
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
_an_used=$((_an_cpu - _an_old_cpu))
if [ "${_an_used#-}" -ge 10 ] || [ "$_an_written" != "$_an_old_written" ] || is_held_up; then
_an_worked=$_an_now _an_old_cpu=$_an_cpu _an_old_written=$_an_written
fi
done
}
_an_box=$1/busybox _an_name=$2 _an_pipes=$1/containers/$2 _an_start=$3 _an_grace=$4 _an_cgroups=$5
shift 5
_an_busy='' _an_stopped='' _an_task='' _an_failed=0 _an_stops=0 _an_result=''
signal_task() {
[ -z "$_an_task" ] || kill "-$1" "-$_an_task" 2>&- || kill "-$1" "$_an_task" 2>&-
}
stop() {
[ "$_an_busy" ] || exit "$_an_failed"
_an_stopped=1
[ $((_an_stops += 1)) != 1 ] || signal_task TERM
}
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
wait_for() {
while _an_woken=''; wait "$1" 2>&-; _an_status=$?; [ "$_an_woken" ]; do :; done
}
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
writes_result() {
case $_an_result in
outputs) _an_path=$ARRAYNODE_OUTPUTS/ ;;
stdout) _an_path=$_an_log.stdout.pipe ;;
*) return 1 ;;
esac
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
unpack_checkpoint() {
"$_an_box" tar -xof "$1" -C "$ARRAYNODE_CHECKPOINT" && "$_an_box" rm -f "$1" || exit 1
}
share_outputs() {
"$_an_box" find "$ARRAYNODE_OUTPUTS" "$_an_folder/checkpoint" \
\( -type d ! -perm -777 -o -type f ! -perm -444 \) \
-exec "$_an_box" chmod a+rwX {} + 2>/dev/null
}
run_attempt() {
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

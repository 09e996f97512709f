# What leftovers.sh needs in a pod with no copilot, where the container's log is the result and the shell may be
# the image's own. Nothing is killed here, since the container's end does that.

# The kernel counts a process's writes only as a whole, so a write to any file counts as progress.
writes_result() {
    for _an_fd in "$1"/fd/*; do
        [ "$_an_fd" -ef "/proc/$$/fd/1" ] || continue
        { read -r _an_key; read -r _an_key; } <"$1/io" && _an_written="$_an_written $_an_key"
        return 0
    done
    return 1
}

is_held_up() {
    for _an_process in $_an_writers; do
        _an_key=''
        read -r _an_key <"/proc/$_an_process/wchan"
        case $_an_key in *pipe_write) return 0 ;; esac
    done 2>/dev/null
    return 1
}

pause() {
    ${_an_box:+"$_an_box"} sleep "$1" 2>/dev/null
}

# Fails if ending the container now would cut the log short. A process that cannot print is not waited for.
await_printers() {
    look_at_leftovers
    [ -z "$_an_writers" ] || await_leftovers || [ -z "$_an_writers" ]
}

# Prints, as quoted words, the variables that the shell has dropped for a name such as log.level.
quote_odd_variables() {
    export LC_ALL=C
    tr '\n\0' '\1\n' </proc/$$/environ |
        sed -e '/^[A-Za-z_][A-Za-z0-9_]*=/d' -e '/=/!d' -e "s/'/'\"'\"'/g" -e "s/^/'/" -e "s/\$/'/" |
        tr '\n\1' ' \n'
}

# Does what exec_program does, with the image's own tools in place of the static busybox.
exec_from_image() {
    _an_odd=$(quote_odd_variables 2>/dev/null)
    eval "exec ${_an_odd:+env -- $_an_odd}" '"$_an_program" "$@"'
}

# Lets the static busybox at $_an_box start a program of the image as the container runtime would.

# Left to search by itself, busybox would run its own sort or sh in place of the image's.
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

# The shell drops a variable with a name such as log.level. Keep those as _an_odd_1 and so on.
keep_if_odd() {
    case ${1%%=*} in
    "$1") ;;
    [0-9]* | *[!A-Za-z0-9_]*) _an_odd=$((_an_odd + 1)); eval "_an_odd_$_an_odd=\$1" ;;
    *) return 1 ;;
    esac
}

keep_odd_variables() {
    _an_odd=0
    while IFS= read -r -d '' _an_key; do
        keep_if_odd "$_an_key"
    done </proc/self/environ
}

# Takes the program's arguments. Call it in the background, after find_program and keep_odd_variables.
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

# Gives one attempt of a Flyte task what Flyte would, then runs it. columns.py names the files read here.
# Each variable starts with _fl_, since a name that the environment also has would be changed for the task.
set -e
_fl_from=$ARRAYNODE_INPUTS _fl_inputs=$ARRAYNODE_INPUTS/flyte _fl_outputs='' _fl_box=''
. "$_fl_from/settings"

export FLYTE_ATTEMPT_NUMBER="$ARRAYNODE_ATTEMPT" FLYTE_K8S_ARRAY_INDEX="$ARRAYNODE_INDEX"
# A map_task adds the two, and so takes the only element of its lists.
export BATCH_JOB_ARRAY_INDEX_VAR_NAME=FLYTE_K8S_ARRAY_INDEX
[ -z "$_fl_is_map_task" ] || export BATCH_JOB_ARRAY_INDEX_OFFSET="-$ARRAYNODE_INDEX"
# The first would hide error.pb behind an exit code, the second would leave outputs in scratch space,
# and the others would give error.pb a random name.
unset FLYTE_FAIL_ON_ERROR _F_L_MIN_SIZE_MB _F_DES FLYTE_INTERNAL_DIST_ERROR_STRATEGY

$_fl_box mkdir -p "$_fl_inputs"
# Two serialised maps, one after the other, read as one.
for _fl_file in bound item; do $_fl_box base64 -d <"$_fl_from/$_fl_file"; done >"$_fl_inputs/inputs.pb"
[ ! -e "$_fl_from/template" ] || $_fl_box base64 -d <"$_fl_from/template" >"$_fl_from/task.pb"
for _fl_file in "$_fl_from"/file-*; do
    [ ! -e "$_fl_file" ] || $_fl_box cp -RL "$_fl_file" "$_fl_inputs/${_fl_file#"$_fl_from"/file-}"
done
# Flyte names the files of a list by their place alone, and makes no folder for an output.
for _fl_name in $_fl_file_lists; do
    for _fl_file in "$_fl_inputs/$_fl_name"/*.*; do
        _fl_last=${_fl_file##*/}
        [ ! -e "$_fl_file" ] || $_fl_box mv "$_fl_file" "$_fl_inputs/$_fl_name/${_fl_last%%.*}"
    done
done
for _fl_file in "$ARRAYNODE_OUTPUTS"/*; do [ ! -d "$_fl_file" ] || $_fl_box rmdir "$_fl_file"; done

replace() {
    _fl_rest=$_fl_word _fl_word=''
    while [ "${_fl_rest#*"$1"}" != "$_fl_rest" ]; do
        _fl_word=$_fl_word${_fl_rest%%"$1"*}$2 _fl_rest=${_fl_rest#*"$1"}
    done
    _fl_word=$_fl_word$_fl_rest
}
_fl_previous='""'
[ "$ARRAYNODE_ATTEMPT" = 0 ] || _fl_previous=$_fl_raw/$ARRAYNODE_INDEX/$((ARRAYNODE_ATTEMPT - 1))/_flytecheckpoints
for _fl_word; do
    case $_fl_word in *@arraynode:*)
        replace @arraynode:attempt@ "$ARRAYNODE_ATTEMPT"
        replace @arraynode:previous@ "$_fl_previous"
    esac
    shift
    set -- "$@" "$_fl_word"
done

# Left to search by itself, busybox would run its own sort or sh in place of the image's.
_fl_program=$1 _fl_rest=$PATH:
shift
while [ "$_fl_rest" ] && [ "${_fl_program#*/}" = "$_fl_program" ]; do
    _fl_file=${_fl_rest%%:*}/$_fl_program _fl_rest=${_fl_rest#*:}
    if [ -f "$_fl_file" ] && [ -x "$_fl_file" ]; then _fl_program=$_fl_file; fi
done

[ "$_fl_outputs" ] || exec "$_fl_program" "$@"
# The whole group is signalled. This shell stays, so that the task gets its grace period.
trap : TERM
"$_fl_program" "$@"
$_fl_box find "$_fl_outputs" -mindepth 1 -maxdepth 1 -exec $_fl_box mv {} "$ARRAYNODE_OUTPUTS" \;

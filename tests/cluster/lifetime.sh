# What testcluster and testslurm share: finding a cluster's first process, waiting for its servers, and ending it.
# The script sets SELF, STATE and LAUNCHER, and its cluster writes the files `pid` and `cgroups` in STATE.

die() { echo "${SELF##*/}: $*" >&2; exit 1; }

start_time() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" { print $20 }'; }

# Prints the PID of the cluster's first process; the start time guards against PID reuse.
init_pid() {
    local pid started
    [[ -s $STATE/pid ]] && read -r pid started <"$STATE/pid" &&
        [[ $(start_time "$pid") == "$started" ]] && echo "$pid"
}

# await WHAT CMD...: retries CMD until it succeeds, or stops the cluster and keeps its logs.
await() {
    local what=$1 deadline=$((SECONDS + 90))
    shift
    until ("$@") &>/dev/null; do
        if ((SECONDS > deadline)) || ! kill -0 "$LAUNCHER" 2>/dev/null; then
            tail -n 5 "$STATE"/log/*.log >&2
            stop
            die "gave up waiting for $what; the logs are in $STATE/log"
        fi
        sleep 0.3
    done
}

stop() {
    local pid dir tries=100
    if pid=$(init_pid); then kill -KILL "$pid"; fi
    [[ -f $STATE/cgroups ]] || return 0
    while read -r dir; do
        # A cgroup can be removed once its last process has gone.
        while [[ -d $dir ]] && ! find "$dir" -depth -type d -delete 2>/dev/null; do
            ((tries--)) || die "$dir is still in use"
            sleep 0.1
        done
    done <"$STATE/cgroups"
}

cmd_down() {
    stop
    rm -rf --one-file-system "$STATE"
}

# Takes the cluster down if its owner ends without doing so.
cmd_follow() {
    while [[ $(start_time "$1") ]]; do
        [[ -d $STATE ]] || return 0
        sleep 1
    done
    cmd_down
}

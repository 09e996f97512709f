"""Tells apart the reasons why a job is pending. Slurm lists them in src/common/job_state_reason.c."""

import re

_ON_ONE_JOB = re.compile(
    r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|MaxMemPerLimit|Partition(Config|NodeLimit|TimeLimit)"
    r"|(Account|QOS)NotAllowed|.* not (in group )?permitted to use this partition.*"
)
# InvalidAccount is left out: a Slurm without accounting can show it for a job that then starts.
_DEAD_END = re.compile(
    r"BadConstraints|DependencyNeverSatisfied|InvalidQOS|Reservation(| \S+ was )[Dd]eleted"
)
_ON_TIME_OF_ONE_JOB = re.compile(r"(QOS|Assoc)Max\w*(WallDuration|Minutes)PerJob(Limit)?")
_ON_SHARED_TIME = re.compile(r"(QOS|Assoc)Grp\w*(Minutes|Wall)(Limit)?|Max\w+RunMinsPer\w+")


def never_lifts(reason: str, *, has_alternatives: bool) -> bool:
    """Whether a job that is pending for this reason stays so, whichever other jobs end.

    A job that may use several partitions or QOSs shows the reason of just one, and may yet run in another.
    """
    return bool(_DEAD_END.fullmatch(reason) or (_ON_ONE_JOB.fullmatch(reason) and not has_alternatives))


def needs_less_time(reason: str, *, has_partitions: bool) -> bool:
    """Whether the job's time limit is longer than a single job's may be."""
    return bool(_ON_TIME_OF_ONE_JOB.fullmatch(reason)) or (
        reason == "PartitionTimeLimit" and not has_partitions
    )


def may_need_less_time(reason: str) -> bool:
    """Whether the job's time does not fit into one partition, or into the minutes that many jobs share."""
    return bool(_ON_SHARED_TIME.fullmatch(reason)) or reason == "PartitionTimeLimit"

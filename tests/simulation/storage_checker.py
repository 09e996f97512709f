"""Checks the claim, the results and the cache, from the bucket's files and from what the pods made."""

import json
from collections import defaultdict

from tests.simulation import bucket
from tests.simulation.checker import require


class StorageChecker:
    def __init__(self, spec, source, cached, *, is_refused):
        self.spec, self.source = spec, source
        self.stored = bucket.files(spec.output_prefix)
        self.cached = set(cached)
        self.is_refused = self.is_anothers = is_refused
        self.others_files = dict(self.stored)
        self.made = defaultdict(set)
        """Each attempt's outputs. A pod that a dead host created late may make a second."""
        self.hits, self.successes = {}, {}
        self.outputs = {}
        """The stored output of each item whose success is saved."""
        self.phase = "pending"
        self.may_have_gathered = False

    @property
    def word(self):
        return self.spec.task.command[0]

    def taken_over(self):
        self.is_anothers, self.others_files = True, dict(self.stored)
        self.may_have_gathered = self.phase == "gathering"

    def committed(self, attempt, x, output):
        is_own = self.is_anothers or x == self.source.value(attempt.index)
        require(is_own, "an item runs on its own value", attempt, x)
        self.made[attempt].add(output)

    def launching(self, job, generation):
        require(not self.is_refused, "another map's prefix is left alone", job)
        if self.is_anothers:
            return
        stored = self.stored
        require(json.loads(stored["task.json"])["command"] == [self.word], "the stored task is the spec's")
        for attempt in job.attempts:
            is_there = f"{attempt.index}/{attempt.number}/outputs.json" in stored
            require(not self.is_cached(attempt.index), "a hit starts nothing", attempt, generation)
            require(not is_there or attempt in self.made, "no earlier record waits for an attempt", attempt)

    def is_cached(self, index):
        is_same = self.word == bucket.FIRST_WORD and self.source.value(index) == 100 + index
        return index in self.cached and is_same

    def may_hit(self, subtask, generation):
        if (subtask.index, subtask.attempt) in self.made or subtask.index not in self.cached:
            return False
        require(self.is_cached(subtask.index), "a hit is of the same task and item", subtask, generation)
        self.hits[subtask.index] = f"{self.word} {self.source.value(subtask.index)} cached"
        return True

    def status_saved(self, status, subtasks):
        stored, was, self.phase = self.stored, self.phase, status.phase.label
        if self.is_anothers:
            # Pods that were running at a take-over still write their records.
            kept = {name: data for name, data in stored.items() if self.is_refused or not name[0].isdigit()}
            changed = kept.items() - self.others_files.items()
            require(not changed, "another map's prefix is left alone", changed)
            is_new_success = self.phase == "succeeded" != was
            require(not is_new_success or self.may_have_gathered, "results are the map's own", status)
        elif self.phase == "running":
            require("results.jsonl" not in stored, "no old results are left", status)
        elif self.phase == "succeeded":
            lines = [json.loads(line) for line in stored["results.jsonl"].splitlines()]
            self.check_lines(status, lines, "the gathered results are right")
        elif self.phase == "failed":
            require(was != "gathering", "the gathered results are right", status.reason)
        self.successes = {
            each.index: (each.index, each.attempt) for each in subtasks if each.phase.label == "succeeded"
        }
        for index, attempt in self.successes.values():
            if index not in self.outputs and (record := stored.get(f"{index}/{attempt}/outputs.json")):
                self.outputs[index] = json.loads(record)["outputs"]["y"]

    def check_results(self, status, results):
        """Returns them as a list, or None if they are rightly withheld."""
        try:
            results = list(results)
        except ValueError as error:
            require(
                self.is_anothers and self.spec.output_prefix in str(error), "results are the map's own", error
            )
            return None
        self.check_lines(status, [each.to_dict() for each in results], "results are the map's own")
        return results

    def check_lines(self, status, lines, check):
        require(len(lines) == status.size, check, lines)
        for subtask, line in zip(status.subtasks(), lines, strict=True):
            require((line["index"], line["phase"]) == (subtask.index, subtask.phase.label), check, line)
            is_withheld = self.is_anothers and self.spec.open and not status.has_begun
            has_no_input = (is_withheld or self.source.may_lack_input(subtask)) and not line["inputs"]
            require(has_no_input or line["inputs"] == {"x": self.source.value(subtask.index)}, check, line)
            if subtask.phase.label == "succeeded":
                x = self.source.value(subtask.index)
                own = {*self.made.get((subtask.index, subtask.attempt), ()), self.hits.get(subtask.index)}
                require(line["outputs"]["y"] in own and f" {x} " in line["outputs"]["y"], check, line, own)
            else:
                require(line["outputs"] is None, check, line)

    def check_cache(self, later_results, *, is_complete):
        """`later_results` are those of a map over the same task and items that has run nothing."""
        for result in later_results:
            start = f"{self.word} {self.source.value(result.index)} "
            if result.outputs:
                require(result.outputs["y"].startswith(start), "a hit is of the same task and item", result)
            elif is_complete and not self.is_anothers:
                made = self.made.get(self.successes.get(result.index), ())
                require(
                    not made or not all(each.startswith(start) for each in made), "successes are cached", made
                )

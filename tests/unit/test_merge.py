import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpu_nb._worker.hub import line_merge
from tpu_nb._worker.hub.line_merge import PATIENCE, LineMerger
from tpu_nb._worker.hub.merge import Merger
from tpu_nb._worker.lines import split_lines

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=200)
texts = st.text("ab\r\n", min_size=1, max_size=6)
writes = st.tuples(st.integers(0, 2), st.sampled_from(["stdout", "result"]), texts, st.sampled_from([0, 0, 0.5, 2]))


@repeatable
@given(texts)
def test_splitting_keeps_every_character(text):
    assert "".join(split_lines(text)) == text


def test_a_carriage_return_starts_a_line_unless_it_ends_one():
    assert split_lines("a\r\n\r1%\r2%\n\nb") == ["a\r\n", "\r1%", "\r2%\n", "\n", "b"]


@repeatable
@given(st.lists(writes, max_size=25))
def test_no_line_is_lost_repeated_reordered_or_late(writes):
    merger, now = Merger(3), 0
    printed, shown = [[], [], []], [[], [], []]
    for host, stream, text, pause in [*writes, (0, "stdout", "", PATIENCE)]:
        merger.add(host, stream, text, now)
        printed[host] += [(stream, character, now) for character in text]
        now += pause
        for hosts, merged_stream, merged in merger.take(now):
            for each in hosts:
                shown[each] += [(merged_stream, character) for character in merged]
        assert all(now - at < PATIENCE for each in range(3) for *_, at in printed[each][len(shown[each]) :])
    assert shown == [[entry[:2] for entry in entries] for entries in printed]
    assert not merger.waiting


@repeatable
@given(st.lists(st.sampled_from(["a\n", "b\n"]), min_size=1, max_size=6), st.data())
def test_identical_output_shows_once_and_at_once(lines, data):
    merger, left = Merger(3), [iter(lines) for _ in range(3)]
    for host in data.draw(st.permutations([0, 1, 2] * len(lines))):
        merger.add(host, "stdout", next(left[host]), 0)
    assert merger.take(0) == [((0, 1, 2), "stdout", "".join(lines))]


@repeatable
@given(
    st.lists(st.tuples(st.integers(0, 2), st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=3)), max_size=12)
)
def test_blocks_merge_as_lines_would(writes):
    def merged(merger):
        found = []
        for host, lines in writes:
            merger.add(host, "stdout", "\n".join(lines) + "\n", 0)
            found += merger.take(0)
        return [(hosts, line) for hosts, _, text in found + merger.take(math.inf) for line in "".join(text).split()]

    assert merged(Merger(3)) == merged(LineMerger(3))


@pytest.mark.parametrize("seed", range(60))
def test_many_hosts_in_a_few_kinds_lose_nothing_and_show_common_lines_once(seed):
    """Their batches end anywhere. Some hosts print more, some late, and some nothing."""
    dice, hosts = random.Random(seed), 96
    extras = dice.sample([["stdout"], ["result"], ["display"], ["stdout", "stdout"]], dice.randrange(3))
    silent, late = ({dice.randrange(hosts)} if dice.random() < 0.25 else set() for _ in range(2))
    kinds = {host: dice.randrange(len(extras) + 1) for host in range(hosts) if host not in silent}

    def printed(host):
        yield from [("stdout", f"host {host}\n")] * (seed % 3 == 0)
        for step in range(80):
            for stream in extras[kinds[host] - 1] if kinds[host] and step % 30 == 9 else ():
                yield stream, f"kind {kinds[host]} at {step}\n"
            yield "stdout", f"step {step}\n"

    merger, left, merged = Merger(hosts), {host: list(printed(host)) for host in kinds}, []
    for tick in range(60):
        for host, lines in left.items():
            due = len(lines) - max(0, 80 - 4 * (tick - 25 * (host in late)))
            if due > 0 and (tick + host) % 4 == 0:
                for stream, text in lines[:due]:
                    merger.add(host, stream, text, tick / 10)
                del lines[:due]
        merged += merger.take(tick / 10)
    merged += merger.take(math.inf)
    lines = [(who, stream, line) for who, stream, text in merged for line in split_lines(text)]
    for host in range(hosts):
        assert [it[1:] for it in lines if host in it[0]] == list(printed(host) if host in kinds else ())
    assert sum(it[2].startswith("step") and set(it[0]) != late for it in lines) == 80 and not merger.waiting


def test_thousands_of_hosts_are_not_merged_line_by_line(monkeypatch):
    """Not even after each has printed a line of its own, or while host 0 prints more."""
    merger, split = Merger(2304), []
    for step in range(10):
        if step == 2:
            monkeypatch.setattr(line_merge, "split_lines", lambda text: split.append(text) or split_lines(text))
        for host in range(2304):
            lines = range(max(0, 20 * step - host % 9), 20 * step + 20 - host % 9)
            text = "".join(f"step {line}\n" + "saved\n" * (host == 0 and line % 20 == 0) for line in lines)
            merger.add(host, "stdout", text if step else f"host {host}\n{text}", step / 10)
        assert merger.take(step / 10)
    assert 0 < len(split) < 50


def test_a_line_that_some_hosts_lack_waits_and_is_shown_for_those_that_have_it():
    merger = Merger(3)
    merger.add(2, "stdout", "odd\n", 0)
    merger.add(0, "stdout", "odd\n", 1)
    assert merger.take(1) == []
    assert merger.take(PATIENCE) == [((0, 2), "stdout", "odd\n")]


def test_a_common_line_takes_earlier_ones_with_it():
    merger = Merger(2)
    merger.add(0, "stdout", "done\n", 0)
    merger.add(1, "stdout", "mine\ndone\n", 0)
    assert merger.take(0) == [((1,), "stdout", "mine\n"), ((0, 1), "stdout", "done\n")]


def test_hosts_that_come_to_agree_after_a_flood_are_merged_again():
    merger, same = Merger(3), "".join(f"step {step}\n" for step in range(3000))
    own = ["".join(f"{host}: {step}\n" for step in range(20_000)) for host in range(3)]
    for host in range(3):
        merger.add(host, "stdout", own[host], 0)
    assert merger.take(0) == []
    for host, cut in enumerate((9, 7000, 20_000)):
        cut = same.index("\n", cut) + 1
        merger.add(host, "stdout", same[:cut], 0)
        merger.add(host, "stdout", same[cut:], 0)
    assert merger.take(0) == [*(((host,), "stdout", own[host]) for host in range(3)), ((0, 1, 2), "stdout", same)]


def test_many_shared_lines_between_differing_ones_are_no_flood():
    merger, same = Merger(3), "".join(f"step {step}\n" for step in range(20_000))
    for host in range(3):
        merger.add(host, "stdout", f"{host} begins\n{same}" + f"{host} ends\n" * 200, 0)
    assert ((0, 1, 2), "stdout", same) in merger.take(math.inf)


def test_displays_are_neither_split_nor_joined():
    merger = Merger(1)
    merger.add(0, "display", "{\n}", 0)
    merger.add(0, "display", "{}", 0)
    assert merger.take(math.inf) == [((0,), "display", "{\n}"), ((0,), "display", "{}")]

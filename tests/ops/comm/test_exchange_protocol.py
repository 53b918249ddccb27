"""An exhaustive search of the exchange's buffer protocols, over every order of memory events.

The model keeps only the order that the hardware promises. Within a kernel, a rank's stores land and
its loads succeed in any order, apart from true dependencies. A kernel ends when all have, and the
rank's next kernel starts after that. A slot is one word, since each word is checked by itself.
"""

import dataclasses
import itertools

import pytest

EMPTY = None


@dataclasses.dataclass(frozen=True)
class Event:
    """A store of `value`, or a load that is retried until `ready` and must then see `value`."""

    address: tuple
    value: object
    after: tuple = ()  # Indices of events in the same kernel.
    ready: object = None

    @property
    def is_load(self):
        return self.ready is not None


def search(programs):
    """The faults that some schedule reaches. `programs[rank]` is a list of kernels of events."""
    addresses = {e.address for program in programs for kernel in program for e in kernel}
    place = {address: index for index, address in enumerate(addresses)}
    start = (((0, 0),) * len(programs), (EMPTY,) * len(place))
    seen, frontier, faults = {start}, [start], set()
    while frontier:
        progress, memory = frontier.pop()
        stuck = any(call < len(programs[0]) for call, _ in progress)
        for rank, (call, done) in enumerate(progress):
            kernel = programs[rank][call] if call < len(programs[rank]) else []
            for index, event in enumerate(kernel):
                if done >> index & 1 or not all(done >> earlier & 1 for earlier in event.after):
                    continue
                cell, after = place[event.address], memory
                if not event.is_load:
                    after = (*memory[:cell], event.value, *memory[cell + 1 :])
                elif not event.ready(memory[cell]):
                    continue
                elif event.value is not None and memory[cell] != event.value:
                    faults.add("stale read")
                stuck = False
                now_done = done | 1 << index
                moved = (call + 1, 0) if now_done == (1 << len(kernel)) - 1 else (call, now_done)
                state = ((*progress[:rank], moved, *progress[rank + 1 :]), after)
                if state not in seen:
                    seen.add(state)
                    frontier.append(state)
        if stuck:
            faults.add("deadlock")
    return faults


def has_arrived(word):
    return word is not EMPTY


def allreduce_norm_program(rank, ranks, sizes, *, generations=2, resets=True, polls_peers=False):
    """custom_calls/comm/allreduce_norm_kernel.cuh. A slot: owner, sender, row, generation."""
    program, uses = [], [0] * max(sizes)
    for call, tokens in enumerate(sizes):
        kernel = []
        for token, peer in itertools.product(range(tokens), set(range(ranks)) - {rank}):
            generation = uses[token] % generations
            theirs, ours = (peer, rank, token, generation), (rank, peer, token, generation)
            # The faulty design leaves a partial in the sender's memory, for the peer to fetch.
            pushed, polled = (ours, theirs) if polls_peers else (theirs, ours)
            kernel.append(Event(pushed, call))
            kernel.append(Event(polled, call, ready=has_arrived))
            if resets and not polls_peers:
                kernel.append(Event(ours, EMPTY, after=(len(kernel) - 1,)))
            if resets and polls_peers:
                kernel.append(Event((rank, peer, token, (generation - 1) % generations), EMPTY))
        for token in range(tokens):
            uses[token] += 1
        program.append(kernel)
    return program


def all_gather_program(rank, ranks, rounds, *, buffers=2, fenced=True):
    """One block of custom_calls/comm/all_gather.cu. Its barriers make each round a kernel."""
    program, peers = [], sorted(set(range(ranks)) - {rank})
    for round_ in range(1, rounds + 1):
        buffer = round_ % buffers
        kernel = [Event((peer, rank, buffer), round_) for peer in peers]
        stores = tuple(range(len(peers))) if fenced else ()
        kernel += [Event((peer, rank, "flag"), round_, after=stores) for peer in peers]
        flags = tuple(range(len(kernel), len(kernel) + len(peers)))
        kernel += [
            Event((rank, peer, "flag"), None, ready=lambda sent, least=round_: (sent or 0) >= least)
            for peer in peers
        ]
        kernel += [
            Event((rank, peer, buffer), round_, after=flags, ready=lambda _: True) for peer in peers
        ]
        program.append(kernel)
    return program


def faults_of(make_program, ranks, *arguments, **options):
    return search([make_program(rank, ranks, *arguments, **options) for rank in range(ranks)])


def test_allreduce_norm_is_safe_for_every_sequence_of_sizes():
    # A slot is reused at its row's third use, so five calls cover reuse twice over.
    for sizes in itertools.product((1, 2), repeat=5):
        assert not faults_of(allreduce_norm_program, 2, sizes), sizes


def test_allreduce_norm_is_safe_among_three_ranks():
    assert not faults_of(allreduce_norm_program, 3, (1, 1, 1, 1))


@pytest.mark.parametrize("generations", [2, 3])
def test_the_search_finds_the_deadlock_when_a_rank_polls_a_peers_buffer(generations):
    options = {"polls_peers": True, "generations": generations}
    assert "deadlock" in faults_of(allreduce_norm_program, 2, (1, 1, 1), **options)


def test_the_search_finds_that_one_generation_is_too_few():
    assert "deadlock" in faults_of(allreduce_norm_program, 2, (1, 1, 1), generations=1)


def test_the_search_finds_the_stale_read_when_slots_are_not_reset():
    assert "stale read" in faults_of(allreduce_norm_program, 2, (1, 1, 1), resets=False)


@pytest.mark.parametrize(("ranks", "rounds"), [(2, 6), (3, 3)])
def test_all_gather_is_safe(ranks, rounds):
    assert not faults_of(all_gather_program, ranks, rounds)


@pytest.mark.parametrize("fault", [{"buffers": 1}, {"fenced": False}])
def test_the_search_finds_a_stale_read_in_a_weaker_all_gather(fault):
    assert "stale read" in faults_of(all_gather_program, 2, 3, **fault)

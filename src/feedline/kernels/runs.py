"""Find pieces of memory among the runs that are kept on a device."""

from __future__ import annotations

from feedline.kernels.jit import Ints, kernel


@kernel("b1(i8[:, :], i8, i8[::1], i8[::1], i8[::1], i8[::1], i8[:, ::1])")
def locate(
    pieces: Ints, inner: int, firsts: Ints, starts: Ints, counts: Ints, shifts: Ints, out: Ints
) -> bool:
    """Write a line of each piece's run, and one of its first value's place there.

    `firsts` has the offsets of each stored type's runs. A piece that reads no memory gets -1 and
    keeps its address. Return False if one lies in no run.
    """
    for i in range(len(pieces)):
        address, count, code = pieces[i, 0], pieces[i, 1] * inner, pieces[i, 2]
        run, place = -1, address
        if count > 0 and code < len(firsts) - 1:
            run, end = firsts[code], firsts[code + 1]
            if run == end:
                return False
            while end - run > 1:
                middle = (run + end) >> 1
                run, end = (middle, end) if starts[middle] <= address else (run, middle)
            within = address - starts[run]
            place = within >> shifts[run]
            if within < 0 or place << shifts[run] != within or place + count > counts[run]:
                return False
        out[0, i], out[1, i] = run, place
    return True

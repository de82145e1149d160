from xdapo import config as c
from xdapo.data.corpus import hold_out, read_sources


def test_spellings_of_one_number_are_no_conflict(read, tmp_path):
    firsts, seconds = ["27", "1,200", "0.5", str(2**53)], ["27.0", "1200", "1/2", str(2**53 + 1)]
    one, other = (
        [{"question": f"q{n}", "answer": gold} for n, gold in enumerate(golds)]
        for golds in (firsts, seconds)
    )
    assert [problem.answer for problem in read(one + other)] == firsts[:3]
    read(one, "a.jsonl"), read(other, "b.jsonl")
    data = c.Data(train=[str(tmp_path / name) for name in ("a.jsonl", "b.jsonl")])
    training, _ = read_sources(c.Experiment(name="x", steps=1, data=data), trains=True)
    assert [[p.answer for p in loaded.problems] for loaded in training] == [firsts[:3], []]


def test_the_held_out_slice_does_not_depend_on_row_order(read):
    rows = [{"question": f"q{n}", "answer": n} for n in range(50)]
    slices = [[p.answer for p in hold_out(read(order), 8)] for order in (rows, rows[::-1])]
    assert slices[0] == slices[1]
    assert (len(slices[0]), len(hold_out(read(rows), 256))) == (8, 10)

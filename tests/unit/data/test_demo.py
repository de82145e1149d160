import re

from xdapo.data.demo import demo_rows


def test_demo_answers_are_right_and_no_held_out_sum_is_trained_on():
    def sums(held_out):
        found = []
        for row in demo_rows(held_out=held_out):
            a, b = map(int, re.findall(r"\d+", row["question"]))
            sign = "+" if "more" in row["question"] else "-" if "left" in row["question"] else "*"
            assert int(row["answer"]) == {"+": a + b, "-": a - b, "*": a * b}[sign]
            found.append((sign, *sorted((a, b))))
        return found

    assert len(set(sums(True))) == 96
    assert not set(sums(True)) & set(sums(False))

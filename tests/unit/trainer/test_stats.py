"""How the ranks' figures become a step's metrics."""

from xdapo.trainer.stats import StepStats, step_metrics


def test_rates_count_all_ranks_and_the_slowest_ones_time():
    per_rank = [StepStats(), StepStats()]
    vars(per_rank[0]).update(tokens=300, flops=600.0, seconds=1.0, peak_flops=1e3, peak_bytes=5e9)
    vars(per_rank[1]).update(tokens=100, flops=200.0, seconds=2.0, peak_flops=1e3, peak_bytes=3e9)
    perf = {key: value for key, value in step_metrics(per_rank).items() if key.startswith("perf/")}
    assert perf == {"perf/tokens_per_s": 200, "perf/mfu": 0.2, "perf/peak_memory_gb": 5}

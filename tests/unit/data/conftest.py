import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from xdapo import config as c
from xdapo.data.problems import read_problems


@pytest.fixture
def read(tmp_path):
    def write_and_read(rows, name="data.jsonl", **config):
        path = tmp_path / name
        if isinstance(rows, bytes):
            path.write_bytes(rows)
        elif name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_problems(str(path), c.Data(**config))

    return write_and_read

"""Ways to save some lines of text, each with an independent writer."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def as_csv(lines, header=("id", "text"), **dialect):
    """A table with row numbers in all columns but the one named text, in any letter case."""
    content = io.StringIO()
    writer = csv.writer(content, **dialect)
    writer.writerow(header)
    for number, line in enumerate(lines):
        writer.writerow([line if name.strip().lower() == "text" else number for name in header])
    return content.getvalue()


def as_json_lines(lines, field="text"):
    return "".join(json.dumps({"id": 1, field: line}) + "\n" for line in lines)


def as_parquet(columns, **options):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, **options)
    return content.getvalue()


def as_conllu(lines):
    rows = (enumerate(line.split(), 1) for line in lines)
    return "".join("".join(f"{n}\t{w}" + "\t_" * 8 + "\n" for n, w in row) + "\n" for row in rows)

"""From text files to corpora. Nothing here imports torch. Start reading at `build.build_corpus`.

    files -> tasks -> chunks -> parts -> corpus

- A *task* is a numbered share of the input files. It depends on the inputs alone, so any machine can do any task.
- A *record* is a line, an item of an array or a row of a table. `read` cuts a task into *chunks* of records.
- A *document* is a record's texts. `tokenize` turns a chunk's documents into ids, which are stored as a *part*.
- A *receipt* says what a task, or the whole corpus, was made from. A rerun leaves out the work whose receipt holds.
- `join` puts the parts together, in order.
"""

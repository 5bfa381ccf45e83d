"""datatrove's Gopher filters, MinHash and tokenizer. Takes one JSON argument."""

import json
import sys
import time
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter, LambdaFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import WordTokenizer

job = json.loads(sys.argv[1])
out, seconds = Path(job["out"]), {}


class Spaces(WordTokenizer):
    sent_tokenize = span_tokenize = None

    def word_tokenize(self, text):
        return text.split()


def passes_c4(document):
    return "{" not in document.text and "lorem ipsum" not in document.text.lower()


def note_ids(documents, rank, world_size):
    with (out / "ids" / str(rank)).open("w") as file:
        for document in documents:
            print(document.id, file=file)
            yield document


def stage(name, steps, tasks=job["tasks"]):
    began, workers, logs = time.perf_counter(), min(job["workers"], tasks), str(out / "logs" / name)
    LocalPipelineExecutor(steps, tasks, workers, logging_dir=logs, start_method="fork").run()
    seconds[name] = time.perf_counter() - began


(out / "ids").mkdir(parents=True)
words = {"language": Spaces()} if job["words"] == "spaces" else {}
kept, signatures, pairs, copies = (str(out / n) for n in ("kept", "signatures", "pairs", "copies"))
stage(
    "filters and signatures",
    [
        JsonlReader(job["data"]),
        LambdaFilter(passes_c4),
        GopherQualityFilter(**words),
        GopherRepetitionFilter(**words),
        JsonlWriter(kept, compression=None),
        minhash.MinhashDedupSignature(signatures, **words),
    ],
)
stage(
    "buckets", [minhash.MinhashDedupBuckets(signatures, pairs)], minhash.MinhashConfig.num_buckets
)
stage("clusters", [minhash.MinhashDedupCluster(pairs, copies)], 1)
tokenize = DocumentTokenizer(
    str(out / "tokens"), job["tokenizer"], eos_token="<|endoftext|>", shuffle_documents=False
)
stage("tokens", [JsonlReader(kept), minhash.MinhashDedupFilter(copies), note_ids, tokenize])
print(json.dumps({"stages": seconds}))

"""The adapters for Hugging Face's `datasets`."""

from tensorconv.adapters.protocols import read_object
from tensorconv.adapters.results import Adapter

# A dataset's rows have its format, transform and decoding applied, which its Arrow export lacks.
_DATASET_ADAPTER = Adapter(read_object, is_array=False, is_library=False)

ADAPTERS = {
    # One slice fetches all rows at once. It runs the caller's transform, if there is one.
    "Column": Adapter(lambda column: column[:], is_library=False),
    "Dataset": _DATASET_ADAPTER,
    "IterableDataset": _DATASET_ADAPTER,
}

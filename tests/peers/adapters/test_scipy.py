import numpy as np
import pytest
from scipy import sparse

import tensorconv as tc


@pytest.mark.parametrize("cls", [sparse.csr_array, sparse.coo_array, sparse.csr_matrix])
def test_asarray_sparse_matrix_raises_with_hint(cls):
    with pytest.raises(tc.ConversionError, match=rf"value\[0\]: a {cls.__name__} .*\.toarray"):
        tc.asarray([cls(np.eye(2))])

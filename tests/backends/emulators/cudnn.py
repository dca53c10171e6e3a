"""cuDNN's SDPA graph on the CPU. Like the real one, it sees only pointers and their declared sizes and strides."""

import types

import torch

from tests.backends.emulators.common import MemoryFault, check, flash, raw, read_pages

VERSION = "1.32.0"


class _Tensor:
    def __init__(self, **fields):
        self.ragged_offset = None
        vars(self).update(fields)

    def __getattr__(self, name):
        field = name.removeprefix("set_")
        if field not in ("uid", "output", "dim", "stride", "data_type", "ragged_offset") or field == name:
            raise AttributeError(name)
        return lambda value: setattr(self, field, value) or self

    def get_uid(self):
        return self.uid


class _Graph:
    def __init__(self, library, handle, io_data_type, intermediate_data_type, compute_data_type):
        self._library = library

    def tensor(self, dim, stride, data_type, uid):
        check(len(dim) == len(stride) == 4, "tensors have four dimensions")
        return _Tensor(dim=dim, stride=stride, data_type=data_type, uid=uid)

    def sdpa(
        self,
        q,
        k,
        v,
        attn_scale,
        generate_stats,
        use_padding_mask,
        seq_len_q,
        seq_len_kv,
        diagonal_alignment="TOP_LEFT",
        diagonal_band_left_bound=None,
        diagonal_band_right_bound=None,
        paged_attention_k_table=None,
        paged_attention_v_table=None,
        paged_attention_max_seq_len_kv=None,
    ):
        out, stats = _Tensor(), _Tensor() if generate_stats else None
        self._node = types.SimpleNamespace(**locals())
        return [out, stats]

    def build(self, heuristics):
        n = self._node
        check(n.use_padding_mask, "Ragged offsets are only supported with padding mask.")
        check(n.q.dim[3] % 8 == 0 and n.v.dim[3] % 8 == 0, "hidden_dim should be a multiple of 8")
        if n.paged_attention_k_table:
            width = -(-n.paged_attention_max_seq_len_kv // n.k.dim[2])
            check(n.paged_attention_k_table.dim[2] == width, "block table size must equal ceil(s_kv/block_size)")
        self._library.built.append((*n.q.dim[::2], n.paged_attention_max_seq_len_kv or n.k.dim[2]))

    def get_workspace_size(self):
        return 64

    def execute(self, tensor_dict, workspace, handle, tensor_uids):
        n, given = self._node, dict(zip(tensor_uids, tensor_dict, strict=True))

        def whole(tensor):
            check(given[tensor.uid].dtype == tensor.data_type, "a buffer's bytes would be read as another type")
            return raw(given[tensor.uid], tensor.dim, tensor.stride)

        def rows(tensor, b, count):
            if count > tensor.dim[2]:
                raise MemoryFault(f"{count} rows in a graph built for {tensor.dim[2]}")
            if tensor.ragged_offset is None:  # Every sequence's rows must exist, used or not.
                return whole(tensor)[b, :, :count].transpose(0, 1)
            data, start = given[tensor.uid], int(whole(tensor.ragged_offset).flatten()[b])
            first = data.as_strided((1,), (1,), data.storage_offset() + start)
            return raw(first, (count, tensor.dim[1], tensor.dim[3]), (tensor.stride[2], tensor.stride[1], 1))

        def keys(tensor, table, b, count):
            if table is None:
                return rows(tensor, b, count)
            whole_pages = -(-count // tensor.dim[2]) * tensor.dim[2]  # The unused end of the last one is loaded too.
            return read_pages(whole(tensor).transpose(1, 2), whole(table)[b].flatten(), whole_pages)

        left, right = n.diagonal_band_left_bound, n.diagonal_band_right_bound
        check(n.diagonal_alignment == "BOTTOM_RIGHT" or left is right is None, "the mask would be top-left")
        check(n.q.dim[0] <= 65535, "the launch fails")
        lengths = (whole(x).flatten().tolist() for x in (n.seq_len_q, n.seq_len_kv))
        for b, (queries, count) in enumerate(zip(*lengths, strict=True)):
            if queries and count:
                k, v = keys(n.k, n.paged_attention_k_table, b, count), keys(n.v, n.paged_attention_v_table, b, count)
                band = None if left is None else left - 1, right
                out, lse = flash(rows(n.q, b, queries), k, v, count, n.attn_scale, *band, empty=(torch.nan,) * 2)
                rows(n.out, b, queries).copy_(out)
                if n.stats:
                    written = slice(None, None, n.q.dim[1] // n.k.dim[1] if n.q.dim[2] == 1 else 1)  # As in 9.26.
                    rows(n.stats, b, queries)[:, written, 0] = lse[:, written]


class Cudnn:
    """The `cudnn` module. `built` has each graph's sequences, queries and keys."""

    data_type = types.SimpleNamespace(
        HALF=torch.float16, BFLOAT16=torch.bfloat16, FLOAT=torch.float32, INT32=torch.int32, INT64=torch.int64
    )
    diagonal_alignment = types.SimpleNamespace(TOP_LEFT="TOP_LEFT", BOTTOM_RIGHT="BOTTOM_RIGHT")
    heur_mode = types.SimpleNamespace(A="A", FALLBACK="FALLBACK")
    cudnnGraphNotSupportedError = NotImplementedError

    def __init__(self, version=91900):
        self._version, self.built = version, []

    def backend_version(self):
        return self._version

    def backend_version_string(self):
        return f"{self._version // 10000}.{self._version // 100 % 100}.{self._version % 100}"

    def create_handle(self):
        return object()

    def set_stream(self, handle, stream):
        check(isinstance(stream, int), "a stream is given by its address")

    def pygraph(self, **options):
        return _Graph(self, **options)

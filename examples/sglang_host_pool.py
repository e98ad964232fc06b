"""Check SGLang's backend against a sidecar, without a GPU or a model.

Start `radixkv sidecar --listen unix:kv.sock` and run this twice in the same folder. The first run
saves pages from one of SGLang's host pools, and the second loads them. To serve a model with the
same sglang.json, see docs/sglang.md.
"""

import json
from hashlib import sha256
from pathlib import Path

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

PAGES, PAGE_TOKENS, LAYERS = 8, 64, 4
TOKENS = PAGES * PAGE_TOKENS

# What SGLang's scheduler sets up as it starts.
get_context().override_server_args(model_path="example").install()
device = MHATokenToKVPool(TOKENS, PAGE_TOKENS, torch.bfloat16, 2, 64, LAYERS, "cpu", False)
pool = MHATokenToKVPoolHost(
    device.get_device_pool_infos()[0].buffer_info,
    host_to_device_ratio=2,
    host_size=0,
    page_size=PAGE_TOKENS,
    layout="page_first",
    pin_memory=False,
    device_capacity_tokens=TOKENS,
    start_layer=0,
    end_layer=LAYERS,
)
config = HiCacheStorageConfig(
    tp_rank=0,
    tp_size=1,
    pp_rank=0,
    pp_size=1,
    attn_cp_rank=0,
    attn_cp_size=1,
    is_mla_model=False,
    enable_storage_metrics=False,
    is_page_first_layout=True,
    model_name="example",
    extra_config=json.loads(Path(__file__).with_name("sglang.json").read_text()),
)
backend = StorageBackendFactory.create_backend("dynamic", config, pool)
backend.register_mem_pool_host(pool)

keys = [sha256(b"page %d" % page).hexdigest() for page in range(PAGES)]
indices = pool.alloc(TOKENS)
kv = torch.randn(pool.kv_buffer[:, indices].shape, generator=torch.manual_seed(0)).bfloat16()
if backend.batch_exists(keys) == PAGES:
    loaded = sum(backend.batch_get_v1(keys, indices))
    print(f"loaded {loaded} pages; exact: {torch.equal(pool.kv_buffer[:, indices], kv)}")
else:
    pool.kv_buffer[:, indices] = kv
    print(f"saved {sum(backend.batch_set_v1(keys, indices))} pages")
backend.close()

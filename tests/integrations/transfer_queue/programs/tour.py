"""Core calls, keyed calls, metadata and a sampler of its own, for either package."""

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict
from transfer_queue.metadata import BatchMeta
from transfer_queue.sampler import BaseSampler


class Best(BaseSampler):
    """The highest scores, if it is given any, and otherwise the oldest rows."""

    def sample(self, ready_indexes, batch_size, scores=None, keep=False, **kwargs):
        ranked = sorted(ready_indexes, key=lambda index: -scores[index] if scores else index)
        return ranked[:batch_size], [] if keep else ranked[:batch_size]


def rows(batch, field):
    return [row.tolist() for row in batch[field].unbind()]


ray.init(log_to_driver=False)
tq.init(OmegaConf.create({"controller": {"sampler": Best()}}, flags={"allow_objects": True}))
client = tq.get_client()

meta = client.put(TensorDict({"ids": torch.arange(8).view(4, 2)}, [4]), partition_id="train")
print("put", meta.global_indexes, meta.field_names, meta.is_ready)
meta.update_custom_meta([{"uid": f"u{row}"} for row in range(4)])
client.set_custom_meta(meta)
client.put(TensorDict({"reward": torch.tensor([0.5, 1.5])}, [2]), metadata=meta[2:])
print("produced", [client.check_production_status([field], "train") for field in ("ids", "reward")])

scored = client.get_meta(["ids", "reward"], 2, "train", task_name="update")
print("scored", scored.custom_meta, rows(client.get_data(scored), "ids"))
swapped = BatchMeta.concat(scored.chunk(2)[::-1])
united = swapped.select_fields(["ids"]).union(swapped.select_fields(["reward"]))
print("swapped", client.get_data(united)["reward"].tolist())

for config in ({"scores": [1, 9, 3, 7], "keep": True}, {"scores": [1, 9, 3, 7]}, None):
    chosen = client.get_meta(["ids"], 2, "train", task_name="pick", sampling_config=config)
    print("picked", chosen.global_indexes, client.check_consumption_status("pick", "train"))
client.clear_partition("train")

tq.kv_put("a", "keyed", {"ids": torch.tensor([1, 2, 3]), "text": "x"}, {"step": 1})
tq.kv_batch_put(
    ["b", "a"], "keyed", TensorDict({"ids": torch.tensor([[1], [1]])}, [2]), [{}, {"ok": 1}]
)
print("listed", tq.kv_list())
batch = tq.kv_batch_get(["b", "a"], "keyed")
print("got", list(batch.keys()), batch["ids"].layout, rows(batch, "ids"))
tq.kv_clear(["a", "b"], "keyed")
print("left", tq.kv_list())
tq.close()

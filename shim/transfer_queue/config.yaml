# What init(conf) merges `conf` into.

metrics:
  enabled: false # serve /metrics without a token, at get_metrics_endpoint()
  port: 0 # any free one

controller:
  sampler: SequentialSampler # a built-in one's name, a BaseSampler, or a subclass
  polling_mode: false # whether get_meta returns an empty meta when too few rows are ready
  zmq_info: null # set by init: how clients reach the controller

backend:
  storage_backend: SimpleStorage # the only one
  SimpleStorage:
    total_storage_size: null # in rows; a put beyond it raises
    num_data_storage_units: 2 # has no effect: each node gets one unit
    required_node_resource: null # only nodes with this Ray resource get one
    zmq_info: null
    ssd_offload: # where rows go once memory is full; every node must see the path
      enabled: false
      path: null

# Further arguments of tqasync.integrations.ray.launch, such as `storage` or `capacity`.
tqasync: {}

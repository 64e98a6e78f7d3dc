"""A self-hosted inference server, for the Open Inference Protocol and the OpenAI API.

A request is authenticated (`auth`), routed (`routes`), admitted to a model's queue (`deployment`)
and forwarded to a worker (`relay`). Each worker is a separate process that loads one model and
batches its requests (`worker`). `manager` uploads and switches versions, which `catalog` stores.
"""

"""Small trees, and calls to the file service with nothing of the client in between."""

import grpc

from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.common.trees.chunking import chunk_ref
from instance_manager.v1 import file_service_pb2 as api
from instance_manager.v1.file_service_pb2_grpc import FileServiceStub
from instance_manager.v1.files_pb2 import Chunk, FileTree


def tree_of(*contents):
    """A tree with one file in each chunk, and its chunks."""
    chunks = [
        Chunk(entries=[Chunk.Entry(path=b"f%d" % n, data=data, mode=0o644)]).SerializeToString()
        for n, data in enumerate(contents)
    ]
    size = sum(map(len, contents))
    return FileTree(chunks=map(chunk_ref, chunks), entries=len(chunks), file_bytes=size), chunks


class FileCalls:
    def __init__(self, credentials_file, **scope):
        credentials = load_credentials(credentials_file)
        self._stub = FileServiceStub(grpc.insecure_channel(credentials.addresses[0]))
        self._options = {"metadata": call_metadata(credentials), "timeout": 60}
        self.scope = api.FileScope(**scope)

    def call(self, method, request):
        return getattr(self._stub, method)(request, **self._options)

    def used(self):
        return self.call("GetFileLimits", api.GetFileLimitsRequest(scope=self.scope)).used_bytes

    def missing(self, tree):
        return self.call("FindMissingChunks", api.TreeRequest(scope=self.scope, tree=tree)).indexes

    def put_chunks(self, chunks):
        messages = (
            api.PutChunksRequest(scope=self.scope, chunk=chunk, sha256=chunk_ref(chunk).sha256)
            for chunk in chunks
        )
        self.call("PutChunks", messages)

    def put_tree(self, tree):
        return self.call("PutTree", api.TreeRequest(scope=self.scope, tree=tree)).tree_id

    def store(self, tree, chunks):
        self.put_chunks([chunks[index] for index in self.missing(tree)])
        return self.put_tree(tree)

    def get_tree(self, tree_id):
        return self.call("GetTree", api.GetTreeRequest(scope=self.scope, tree_id=tree_id))

    def get_chunks(self, tree_id, indexes=()):
        request = api.GetChunksRequest(scope=self.scope, tree_id=tree_id, indexes=indexes)
        return [reply.chunk for reply in self.call("GetChunks", request)]

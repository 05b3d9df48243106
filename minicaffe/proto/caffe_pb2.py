"""The classes of proto/caffe.proto, built from its compiled descriptors.

A module from protoc refuses to load on an older protobuf than made it; descriptors load on any.
"""

import pkgutil

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper


def _message_class(descriptor: Descriptor) -> type:
    cls = message_factory.GetMessageClass(descriptor)
    cls.__module__ = __name__
    cls.__qualname__ = descriptor.full_name.removeprefix("caffe.")
    for nested in descriptor.nested_types:
        setattr(cls, nested.name, _message_class(nested))
    return cls


_compiled = pkgutil.get_data(__package__, "caffe.desc") or b""  # importlib.resources is slow to import
(_file,) = descriptor_pb2.FileDescriptorSet.FromString(_compiled).file
# A pool of our own, since converters and other tools put their caffe.proto in the default one.
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(_file.SerializeToString())

Phase = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["Phase"])
globals().update(Phase.items())
globals().update({name: _message_class(each) for name, each in DESCRIPTOR.message_types_by_name.items()})

"""`import caffe`. The wheel moves this file to the top level, where it replaces itself with minicaffe."""

from minicaffe import alias

alias.install()

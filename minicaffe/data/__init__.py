"""Getting data to a net: stores, images, transformation and prefetching."""

"""Hard-negative mining: the documents nearest to each query, by exact inner product."""

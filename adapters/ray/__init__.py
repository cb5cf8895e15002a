"""Items evaluated on a Ray cluster, under the driver's journal and limits."""

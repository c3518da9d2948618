"""The chunk, the columns, the stage contract and the streams that connect stages."""

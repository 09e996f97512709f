"""The life of an attempt: fetch the inputs, run, judge, store, write the record."""

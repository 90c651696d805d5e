# The program, with token tables that are cut as finely as a test asks. tests/harness/launch.py runs it. Its own
# rows_per_slice takes the place of the library's.
upcast_variant(sliced slice_rows.cpp)

"""GLM's reply tags."""

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY = "<arg_key>", "</arg_key>"
VALUE, END_VALUE = "<arg_value>", "</arg_value>"
ALL = (THINK, END_THINK, CALL, END_CALL, KEY, END_KEY, VALUE, END_VALUE)
# The template puts the last two around a tool's result, and a model may imitate it.
IN_REPLIES = (*ALL, "<tool_response>", "</tool_response>")

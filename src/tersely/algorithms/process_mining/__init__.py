"""Process mining on reasoning, for PM4GRPO's conformance reward.

`labeller` turns a text into a trace, which is a list of activities, `discovery` mines a process tree from the
student's trace, and `conformance` scores how well the teacher's trace fits that tree.
"""

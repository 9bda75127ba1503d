"""The former home of a check."""

from tqasync._controller.validation import check_group_task as check_group_task

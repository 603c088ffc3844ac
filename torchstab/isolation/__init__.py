"""Copying a live set-up, and keeping a copy from touching the user's things."""

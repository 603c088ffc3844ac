"""The questions that shadows answer. A study knows no trainer."""

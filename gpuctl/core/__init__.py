"""The allocation library: values, the ledger and placement. No I/O and no clock."""

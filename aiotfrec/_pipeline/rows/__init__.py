"""The stages that only a row stream has: from records to rows, groups, and the mix."""

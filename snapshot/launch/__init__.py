"""Starting and watching ranks. It is handed a callable, and knows no engine."""

"""The menus. Each receives the state, controllers and callbacks that its actions use."""

"""Loading and saving Turnout and transformers models through one interface, `SavedModel`."""

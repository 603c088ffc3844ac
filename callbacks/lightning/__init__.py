"""The engine that trains shadows beside a Lightning Trainer."""

"""The store on SQLite and PostgreSQL. `store` is the way in."""

"""HTTP, with FastAPI on uvicorn: the app, its routers, and the listener that serves it."""

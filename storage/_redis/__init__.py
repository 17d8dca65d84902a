"""The store on Redis or Valkey."""

from storage._redis.store import RedisStorage

__all__ = ["RedisStorage"]

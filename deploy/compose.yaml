# Three containers of two workers each on one run, with PostgreSQL as store and destination.
# Put POSTGRES_PASSWORD in .env, then:  SPIDER=books RUN=books-january docker compose up
services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: convoy
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Put a password in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, convoy]
      interval: 2s
      retries: 30

  crawler:
    build: .
    # With a name, a container that starts late or again joins this run, or reports its result.
    command: [crawl, "${SPIDER:?Name the spider}", --run, "${RUN:?Name the run}", -w, "2"]
    environment:
      CONVOY_STORE: postgresql://convoy:${POSTGRES_PASSWORD}@database/convoy
    depends_on:
      database:
        condition: service_healthy
    deploy:
      replicas: 3
    init: true
    restart: on-failure:5
    stop_grace_period: 1m

volumes:
  database:

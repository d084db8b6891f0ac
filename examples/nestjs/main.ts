// A NestJS microservice for the subscription `nest`. The gateway retries what fails.
import "reflect-metadata";
import { Controller, Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { Ctx, EventPattern, Payload, RmqContext, Transport } from "@nestjs/microservices";

@Controller()
class Orders {
  @EventPattern("order.created")
  charge(@Payload() order: { order_id: number; cents: number }, @Ctx() context: RmqContext): void {
    const [channel, message] = [context.getChannelRef(), context.getMessage()];
    try {
      if (!(order.cents > 0)) throw new Error("cents must be positive");
      console.log(`charged order ${order.order_id}`);
      channel.ack(message);
    } catch {
      channel.reject(message, false);
    }
  }
}

@Module({ controllers: [Orders] })
class App {}

void NestFactory.createMicroservice(App, {
  transport: Transport.RMQ,
  logger: ["error"],
  options: {
    urls: [process.env.AMQP_URL],
    queue: "nest",
    // By default Nest declares the queue, and has the broker forget a message as it is delivered.
    noAssert: true,
    noAck: false,
    prefetchCount: 20,
    // Nest's own format wraps the payload. This takes it bare, with the pattern from `type`.
    deserializer: {
      deserialize: (data: unknown, { type }: { type?: string } = {}) => ({ pattern: type, data }),
    },
  },
}).then((app) => app.listen());

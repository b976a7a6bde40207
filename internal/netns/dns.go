package netns

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/sandboxd/sandboxd/internal/egress"
)

const (
	maxQueryBytes = 1500
	maxLookups    = 32              // at once over UDP; more wait in the socket's buffer
	lookupTimeout = 8 * time.Second // less than ResolvConf's
	answerTTL     = 30              // seconds
)

func (l *Link) serveUDP(ctx context.Context) {
	slots := make(chan struct{}, maxLookups)
	for ctx.Err() == nil {
		query := make([]byte, maxQueryBytes)
		n, from, err := l.gateway.udp.ReadFromUDPAddrPort(query)
		if err != nil {
			continue
		}
		slots <- struct{}{}
		l.tasks.Go(func() {
			defer func() { <-slots }()
			if reply, err := l.answer(ctx, query[:n]); err == nil {
				_, _ = l.gateway.udp.WriteToUDPAddrPort(reply, from) // the client asks again
			}
		})
	}
}

// serveDNS answers queries over TCP until the client stops or sends nonsense.
func (l *Link) serveDNS(ctx context.Context, conn net.Conn) {
	query := make([]byte, maxQueryBytes)
	for {
		var size uint16
		if binary.Read(conn, binary.BigEndian, &size) != nil || size > maxQueryBytes {
			return
		}
		if _, err := io.ReadFull(conn, query[:size]); err != nil {
			return
		}
		reply, err := l.answer(ctx, query[:size])
		if err != nil {
			return
		}
		if _, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)); err != nil {
			return
		}
	}
}

// answer replies to one query. Only addresses are looked up; every other type is
// empty, so nothing that an upstream server says reaches the sandbox.
func (l *Link) answer(ctx context.Context, query []byte) ([]byte, error) {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil, errors.New("not a DNS query")
	}
	reply := dnsmessage.Message{Header: dnsmessage.Header{
		ID: header.ID, OpCode: header.OpCode, Response: true,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}
	question, err := parser.Question()
	if err != nil {
		reply.RCode = dnsmessage.RCodeFormatError
		return reply.Pack()
	}
	reply.Questions = []dnsmessage.Question{question}
	switch {
	case header.OpCode != 0 || question.Class != dnsmessage.ClassINET:
		reply.RCode = dnsmessage.RCodeNotImplemented
	case question.Type == dnsmessage.TypeA:
		reply.Answers, reply.RCode = l.lookUp(ctx, question.Name)
	case question.Type == dnsmessage.TypeAAAA:
		// Always empty, but a success here would hide from resolvers why the other half failed.
		_, reply.RCode = l.lookUp(ctx, question.Name)
	}
	return reply.Pack()
}

// lookUp refuses with "no such name": on any other failure a resolver asks again.
func (l *Link) lookUp(ctx context.Context, name dnsmessage.Name) ([]dnsmessage.Resource, dnsmessage.RCode) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	target, err := l.opts.Policy.Resolve(ctx, name.String())
	if err != nil {
		l.record(err)
		_, refused := errors.AsType[*egress.RefusedError](err)
		if failure, ok := errors.AsType[*net.DNSError](err); refused || ok && failure.IsNotFound {
			return nil, dnsmessage.RCodeNameError
		}
		return nil, dnsmessage.RCodeServerFailure
	}
	return []dnsmessage.Resource{{
		Header: dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: answerTTL},
		Body:   &dnsmessage.AResource{A: l.names.assign(target)},
	}}, dnsmessage.RCodeSuccess
}

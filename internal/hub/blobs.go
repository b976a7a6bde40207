package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

const offsetHeader = "Sandboxhub-Offset"

// blobs holds logs or artifacts: for each a subject, whose messages are its pieces. Every piece names
// the one before it, so a repeat or a change of leader can neither double nor reorder them.
type blobs struct {
	js     jetstream.JetStream
	stream jetstream.Stream
	prefix string
}

// position is the place after a piece. The zero value is the start of a blob.
type position struct {
	sequence uint64
	offset   int64
}

func positionAfter(msg *jetstream.RawStreamMsg) (position, error) {
	offset, err := strconv.ParseInt(msg.Header.Get(offsetHeader), 10, 64)
	if err != nil {
		return position{}, fmt.Errorf("read the offset in %s: %w", msg.Subject, err)
	}
	return position{msg.Sequence, offset + int64(len(msg.Data))}, nil
}

func (b *blobs) add(ctx context.Context, name string, at position, data []byte) (position, error) {
	msg := &nats.Msg{Subject: b.prefix + name, Data: data, Header: nats.Header{offsetHeader: {strconv.FormatInt(at.offset, 10)}}}
	ack, err := b.js.PublishMsg(ctx, msg, jetstream.WithExpectLastSequencePerSubject(at.sequence))
	if err != nil {
		return at, fmt.Errorf("write %s: %w", msg.Subject, err)
	}
	return position{ack.Sequence, at.offset + int64(len(data))}, nil
}

func (b *blobs) end(ctx context.Context, name string) (position, error) {
	msg, err := b.stream.GetLastMsgForSubject(ctx, b.prefix+name)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return position{}, nil
	}
	if err != nil {
		return position{}, fmt.Errorf("read %s: %w", b.prefix+name, err)
	}
	return positionAfter(msg)
}

// writeAt stores the part of data that lies past the blob's end.
func (b *blobs) writeAt(ctx context.Context, name string, offset int64, data []byte) error {
	// Most logs are one piece, which needs no read.
	for guess := offset == 0; ; guess = false {
		var end position
		var err error
		if !guess {
			if end, err = b.end(ctx, name); err != nil {
				return err
			}
		}
		if offset > end.offset {
			return refuse(http.StatusConflict, "offset %d leaves a gap: the log has %d bytes", offset, end.offset)
		}
		if end.offset-offset >= int64(len(data)) {
			return nil
		}
		if _, err := b.add(ctx, name, end, data[end.offset-offset:]); !lostSwap(err) {
			return err
		}
	}
}

// put stores all of body as a new blob, and returns its size.
func (b *blobs) put(ctx context.Context, name string, body io.Reader) (int64, error) {
	var at position
	for {
		// ReadFull would not tell a short last piece from a body that was cut off.
		piece, err := io.ReadAll(io.LimitReader(body, protocol.MaxLogChunk))
		if err != nil {
			return 0, badBody(err)
		}
		if len(piece) == 0 {
			return at.offset, nil
		}
		if at, err = b.add(ctx, name, at, piece); err != nil {
			return 0, err
		}
	}
}

// copyTo writes what follows from, less the blob's first skip bytes, and returns how far it came.
func (b *blobs) copyTo(ctx context.Context, w io.Writer, name string, from position, skip int64) (position, error) {
	err := scan(ctx, b.stream, b.prefix+name, from.sequence+1, func(msg *jetstream.RawStreamMsg) (more bool, err error) {
		if from, err = positionAfter(msg); err != nil || from.offset <= skip {
			return true, err
		}
		size := int64(len(msg.Data))
		_, err = w.Write(msg.Data[max(0, size-(from.offset-skip)):])
		return true, err
	})
	return from, err
}

func (b *blobs) remove(ctx context.Context, name string) error {
	return b.stream.Purge(ctx, jetstream.WithPurgeSubject(b.prefix+name))
}

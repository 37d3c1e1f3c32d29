import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import org.postgresql.PGConnection;

/**
 * Runs one statement in one call of pgJDBC's {@code executeBatch}, and prints the pid of the backend
 * that served it.
 *
 * <p>Usage: {@code JdbcBatch PORT USER autocommit|transaction COUNT SQL}
 *
 * <p>The statement's one parameter is written {@code $1}, and takes the numbers from 1 to COUNT.
 */
public final class JdbcBatch {
    private JdbcBatch() {}

    public static void main(String[] arguments) throws SQLException {
        String url = "jdbc:postgresql://127.0.0.1:" + arguments[0] + "/postgres";
        String user = arguments[1];
        boolean autocommit = arguments[2].equals("autocommit");
        int count = Integer.parseInt(arguments[3]);
        String sql = arguments[4].replace("$1", "?");

        try (Connection connection = DriverManager.getConnection(url, user, "");
                PreparedStatement statement = connection.prepareStatement(sql)) {
            connection.setAutoCommit(autocommit);
            for (int number = 1; number <= count; number++) {
                statement.setInt(1, number);
                statement.addBatch();
            }
            statement.executeBatch();
            if (!autocommit) {
                connection.commit();
            }
            System.out.println(connection.unwrap(PGConnection.class).getBackendPID());
        }
    }
}
